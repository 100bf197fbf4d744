"""What the examples need beside the library: their data, and a comparison with torch."""
