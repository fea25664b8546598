# A sample project. `lakesnap snapshot` applies the dated extracts in data/ to Delta tables in warehouse/.
sources:
  - name: shop
    tables:
      - name: customers
        external:
          location: data/customers/{as_of}.csv
        columns:
          - name: id
            data_tests: [unique, not_null]
      - name: orders
        external:
          location: data/orders/{as_of}.csv
        config:
          loaded_at_field: updated_at
          freshness:
            warn_after: {count: 1, period: day}
        columns:
          - name: id
            data_tests: [unique, not_null]
          - name: total
            data_type: decimal(12,2)

snapshots:
  # These rows do not say when they changed, so their values are compared.
  - name: customers_snapshot
    relation: source('shop', 'customers')
    config:
      unique_key: id
      strategy: check
      check_cols: all
      hard_deletes: invalidate

  - name: orders_snapshot
    relation: source('shop', 'orders')
    config:
      unique_key: id
      strategy: timestamp
      updated_at: updated_at
      hard_deletes: invalidate
