"""The append-only file from which a study resumes. docs/formats.md describes its format."""
