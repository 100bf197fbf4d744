"""One checked call, routed and differentiated. `route` chooses among the others."""
