"""`make bench`: semidet and stock MMDetection in turn, on the same images, detector, resolution and batch."""
