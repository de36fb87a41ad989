"""Whisper, for transcription and for translation into English."""
