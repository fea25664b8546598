sources:
  - name: raw
    config:
      meta: {external_location: data/customers.parquet}
      loaded_at_field: updated_at
      freshness:
        warn_after: {count: 12, period: hour}
        error_after: {count: 2, period: day}
    tables:
      - name: customers
        columns:
          - name: id
            data_tests: [unique, not_null]
          - name: plan
            data_tests:
              - unique
              - not_null: {config: {severity: warn}}
              - accepted_values: {arguments: {values: [free, pro]}, config: {error_if: "> 10"}}
              - relationships: {arguments: {to: "source('raw', 'plans')", field: plan}, config: {where: id < 30}}
      - name: plans
        config:
          meta: {external_location: data/plans.csv}
          loaded_at_field: loaded_at
          freshness: {error_after: null, filter: price = 0}
      - name: customers_by_query
        identifier: customers
        config:
          loaded_at_query: select min(updated_at) from {{ this }}
          freshness:
            warn_after: {count: 36500, period: day}
            error_after: {count: 73000, period: day}
      - name: customers_unchecked
        identifier: customers
        config: {freshness: null}

models:
  - name: current_customers
    columns:
      - name: id
        data_tests:
          - unique
          - relationships: {arguments: {to: "ref('by_values')", field: id}}
