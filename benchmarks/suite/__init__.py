"""Problems on which optimisers are compared at equal trials, and the peers that run them."""
