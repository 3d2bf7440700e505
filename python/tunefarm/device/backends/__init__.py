"""What differs between kinds of device. No other code asks which kind it has."""
