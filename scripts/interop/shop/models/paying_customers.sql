{{ config(materialized='ephemeral') }}
select id, email, balance, updated_at
from {{ source('raw', 'customers') }}
where balance > {{ var('least_balance') }}
qualify row_number() over (partition by email order by updated_at desc) = 1
