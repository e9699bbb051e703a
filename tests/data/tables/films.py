"""A small set of tables, and ways to read it with changes."""

from hetkern.data import from_tables
from tests.data.support import write_files

FILMS = """film,length,rating,plot,cast,genre,part
007,1234.5,PG,"A spy, a car",Ana|Bo,Action,train
7,90,R,a car chase,Bo,Drama,train
NA,100.25,PG,Café spy,,Action,val
Up,80,G,balloons,Ana|Cé,Drama,test
"""
LIKES = "user,film\n1,007\n2,7\n2,NA\n10,Up\n"


def sections(films, likes, node=None, edge=None, labels=None):
    film = {"table": films, "id": "film", "numbers": "length", "categories": "rating", "text": "plot"}
    return {
        "nodes": {"film": film | {"separators": {"cast": "|"}} | (node or {})},
        "edges": [
            {"relation": "user/likes/film", "table": likes, "source": "user", "destination": "film"} | (edge or {}),
            {"relation": "actor/plays_in/film", "source": "cast"},
        ],
        "labels": {"type": "film", "column": "genre", "split": "part"} | (labels or {}),
    }


def read(folder, films=FILMS, likes=LIKES, encoders=None, **changes):
    write_files(folder, {"films.csv": films, "likes.csv": likes})
    return from_tables(**sections(folder / "films.csv", folder / "likes.csv", **changes), encoders=encoders)
