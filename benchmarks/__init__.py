"""What the package gains and costs, at full size on a GPU and, in the folders, on any machine."""
