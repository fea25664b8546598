snapshots:
  - name: by_time
    relation: source('raw', 'customers')
    config: {unique_key: id, strategy: timestamp, updated_at: updated_at, tags: [daily]}
    columns:
      - name: id
        data_tests: [unique]
      - name: dbt_scd_id
        data_tests: [unique, not_null]
  - name: by_values
    relation: source('raw', 'customers')
    config: {unique_key: [id, email], strategy: check, check_cols: all, hard_deletes: new_record, tags: [daily]}
  - name: renamed
    relation: source('raw', 'customers')
    config:
      unique_key: id || '-' || email
      strategy: timestamp
      updated_at: updated_at
      hard_deletes: new_record
      dbt_valid_to_current: timestamp '9999-12-31'
      snapshot_meta_column_names: {dbt_valid_from: starts, dbt_valid_to: ends, dbt_is_deleted: gone}
