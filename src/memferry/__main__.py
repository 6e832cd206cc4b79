from memferry.cli.main import app

app(prog_name="memferry")
