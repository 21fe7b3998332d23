"""What could be rented: GPU specifications, price catalogs, and the filters and ranking that choose among them."""
