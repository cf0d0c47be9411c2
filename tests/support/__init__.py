"""Test-only code: small markets, a reference account, and third-party oracles."""
