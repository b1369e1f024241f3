"""DarkNet YOLO models: a cfg and its weights."""
