import google_crc32c


def masked_crc(data: bytes) -> int:
    """CRC-32C as LevelDB and TFRecord store it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
