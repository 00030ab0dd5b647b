import json
import sqlite3
from contextlib import closing

PASSWORD = "s3cret@/:word"
SMALL = "MIOpenDriver conv -n 4 -c 4 -k 4 -H 6 -W 6"


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def query(statement, *values, file="outputs/tuning.db"):
    with closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(statement, values).fetchall()
