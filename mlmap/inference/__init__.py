"""From a solver's stopping point to a result: verdict, covariance, intervals and text."""
