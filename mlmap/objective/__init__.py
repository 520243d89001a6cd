"""Parameters, data and derivatives: everything that turns a model into a function of a vector."""
