"""Reading, checking and splitting data sets. No torch."""
