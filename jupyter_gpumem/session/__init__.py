"""One process's tracking, which joins the features. A front end begins and ends its spans."""
