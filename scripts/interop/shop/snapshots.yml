external:
  location: data/{table}.*
