"""The ops, by family. Each is declared beside the public function that prepares its input."""
