"""Images: codecs, resizing, warping, colours and boxes."""
