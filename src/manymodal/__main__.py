from manymodal.cli.main import app

app(prog_name="manymodal")
