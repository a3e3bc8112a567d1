"""The labs' solutions. In a student's folder, and in a trial, their imports of mpar.minimal become relative ones."""
