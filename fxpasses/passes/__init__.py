"""FX to FX: cast origins, promotion, cast cancelling and output dtypes."""
