{% snapshot paying %}
{{ config(unique_key='id', strategy='timestamp', updated_at='updated_at', hard_deletes='ignore', tags=['money']) }}
select * from {{ ref('paying_customers') }}
{% endsnapshot %}

{% snapshot with_prices %}
{{ config(unique_key='id', strategy='check', check_cols=['label', 'price']) }}
select c.id, {{ label('c.plan') }} as label, p.price, c.balance
from {{ source('raw', 'customers') }} c
left join {{ source('raw', 'plans') }} p on c.plan = p.plan
{% endsnapshot %}
