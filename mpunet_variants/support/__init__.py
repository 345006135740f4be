"""What every layer needs: safe files, tables, the console and the machine."""
