"""How close the picture is at each speed."""
