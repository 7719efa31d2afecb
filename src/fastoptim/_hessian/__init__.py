"""What `fastoptim.curvature` is built on: flat weights, differences of gradients, and solvers."""
