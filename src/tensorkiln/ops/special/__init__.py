"""Special functions. All are computed in float64, from series whose coefficients are derived here."""
