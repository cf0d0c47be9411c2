"""Conversion of price frames and trading costs to the arrays that the engine reads."""
