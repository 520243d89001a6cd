"""From a formula or arrays to a design, a family and priors, and a result that predicts."""
