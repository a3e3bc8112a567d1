"""As in CUDA 13.0."""


def getVersion():
    return 13, 0


def getSupportedArchs():
    return 75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121
