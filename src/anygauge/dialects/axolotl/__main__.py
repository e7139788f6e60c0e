from anygauge.cli.app import run_as

run_as("axolotl")
