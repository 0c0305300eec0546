"""Each back end joins the runtime to one way of reaching the other ranks."""
