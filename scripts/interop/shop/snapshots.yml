dialect: duckdb
external:
  location: data/{table}.*
