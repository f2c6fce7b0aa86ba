"""Drawing results on their pictures, and writing those as a video."""
