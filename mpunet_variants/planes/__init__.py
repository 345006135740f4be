"""Views, slice sampling, elastic deformation and mapping back."""
