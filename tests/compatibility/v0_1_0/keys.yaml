version: 1
tenants:
  search: {key: sk-search-test, share: 3, tokens_per_minute: 500000}
  trial: {key: sk-trial-test, requests_per_minute: 1}
  operator: {key: sk-operator-test, admin: true}
