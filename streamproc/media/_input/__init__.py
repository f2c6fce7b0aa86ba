"""Opening files, URLs and webcams, and reading packets or images from them."""
