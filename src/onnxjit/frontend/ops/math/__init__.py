"""Element-wise operators, reductions and linear algebra."""
