# For `promtool test rules`.
rule_files: [../../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy pair raises nothing
    interval: 1m
    input_series:
      - { series: 'up{job="pgsqueal", instance="a"}', values: 1x30 }
      - { series: 'up{job="pgsqueal", instance="b"}', values: 1x30 }
      - { series: 'pgsqueal_active{job="pgsqueal", instance="a"}', values: 1x30 }
      - { series: 'pgsqueal_standby{job="pgsqueal", instance="a"}', values: 0x30 }
      - { series: 'pgsqueal_active{job="pgsqueal", instance="b"}', values: 0x30 }
      - { series: 'pgsqueal_standby{job="pgsqueal", instance="b"}', values: 1x30 }
      - { series: 'pgsqueal_region_lag_seconds{job="pgsqueal", instance="a"}', values: 0.5x30 }
      - { series: 'pgsqueal_region_errors_total{job="pgsqueal", instance="a"}', values: 7x30 }
      - { series: 'pgsqueal_gaps_total{job="pgsqueal", instance="a"}', values: 1x30 }
      - { series: 'pgsqueal_start_time_seconds{job="pgsqueal", instance="a"}', values: 0x30 }
      - { series: 'pgsqueal_region_keys_sent_total{job="pgsqueal", instance="a", pass="first"}', values: 0+9000x30 }
      - { series: 'pgsqueal_region_keys_removed_total{job="pgsqueal", instance="a", pass="first"}', values: 0+1x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 30m, exp_samples: [] }

  - name: the daemon dies, and later its targets vanish
    interval: 1m
    input_series:
      - { series: 'up{job="pgsqueal", instance="a"}', values: 1 1 0 0 0 0 stale }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 1m, exp_samples: [] }
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: &down [{ labels: '{alertname="PgsquealDown"}', value: 1 }]
      - { expr: *firing, eval_time: 20m, exp_samples: *down }

  - name: a daemon that cannot stream raises one alert, not one for each region
    interval: 1m
    input_series:
      - { series: 'up{job="pgsqueal", instance="a"}', values: 1x20 }
      - { series: 'pgsqueal_active{job="pgsqueal", instance="a"}', values: 0x20 }
      - { series: 'pgsqueal_standby{job="pgsqueal", instance="a"}', values: 0x20 }
      - { series: 'pgsqueal_region_lag_seconds{job="pgsqueal", instance="a"}', values: 0+60x20 }
    promql_expr_test:
      - { expr: *firing, eval_time: 20m, exp_samples: [{ labels: '{alertname="PgsquealNotStreaming"}', value: 1 }] }

  - name: a gap found before the first scrape is reported
    interval: 1m
    input_series:
      - { series: 'up{job="pgsqueal", instance="a"}', values: 1x5 }
      - { series: 'pgsqueal_gaps_total{job="pgsqueal", instance="a"}', values: 1x5 }
      - { series: 'pgsqueal_start_time_seconds{job="pgsqueal", instance="a"}', values: 0x5 }
    promql_expr_test:
      - { expr: *firing, eval_time: 5m, exp_samples: [{ labels: '{alertname="PgsquealGap"}', value: 1 }] }

  - name: everything else goes wrong
    interval: 1m
    input_series:
      - { series: 'up{job="pgsqueal", instance="a"}', values: 1x20 }
      - { series: 'up{job="pgsqueal", instance="b"}', values: 0x20 }
      - { series: 'pgsqueal_active{job="pgsqueal", instance="a"}', values: 1x20 }
      - { series: 'pgsqueal_region_lag_seconds{job="pgsqueal", instance="a"}', values: 0+60x20 }
      - { series: 'pgsqueal_region_errors_total{job="pgsqueal", instance="a"}', values: 0+60x20 }
      - { series: 'pgsqueal_table_covered{job="pgsqueal", instance="a"}', values: 0x20 }
      - { series: 'pgsqueal_region_purge_owed{job="pgsqueal", instance="a"}', values: 1x20 }
      - { series: 'pgsqueal_gaps_total{job="pgsqueal", instance="a"}', values: 0x15 1x4 }
      - { series: 'pgsqueal_region_rollbacks_total{job="pgsqueal", instance="a"}', values: 0x15 1x4 }
      - { series: 'pgsqueal_retained_wal_bytes{job="pgsqueal", instance="a"}', values: 5000x20 }
      - { series: 'pgsqueal_max_held_wal_bytes{job="pgsqueal", instance="a"}', values: 1000x20 }
      - { series: 'pgsqueal_journal_up{job="pgsqueal", instance="a"}', values: 0x20 }
      - { series: 'pgsqueal_counted_as_synchronous{job="pgsqueal", instance="a"}', values: 1x20 }
      - { series: 'pgsqueal_region_keys_sent_total{job="pgsqueal", instance="a", pass="first"}', values: 0+9000x20 }
      - { series: 'pgsqueal_region_keys_removed_total{job="pgsqueal", instance="a", pass="first"}', values: 0x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="PgsquealInstanceDown"}', value: 1 }
          - { labels: '{alertname="PgsquealRegionLagging"}', value: 1 }
          - { labels: '{alertname="PgsquealRegionFailing"}', value: 1 }
          - { labels: '{alertname="PgsquealTableUncovered"}', value: 1 }
          - { labels: '{alertname="PgsquealPurgeStuck"}', value: 1 }
          - { labels: '{alertname="PgsquealGap"}', value: 1 }
          - { labels: '{alertname="PgsquealRedisRolledBack"}', value: 1 }
          - { labels: '{alertname="PgsquealWalRetained"}', value: 1 }
          - { labels: '{alertname="PgsquealJournalFailing"}', value: 1 }
          - { labels: '{alertname="PgsquealCountedAsSynchronous"}', value: 1 }
          - { labels: '{alertname="PgsquealNothingRemoved"}', value: 1 }
