from kernelmut.as_json import to_json as to_json
