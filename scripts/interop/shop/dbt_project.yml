name: shop
profile: shop
vars:
  least_balance: -5000
snapshots:
  shop:
    +schema: history
    +hard_deletes: invalidate
