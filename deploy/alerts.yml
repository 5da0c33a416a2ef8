# Scrape the instances of one slot as one job, whose name starts with "pgsqueal".
# docs/runbook.md has an entry under each alert's name.
groups:
  - name: pgsqueal
    rules:
      - alert: PgsquealDown
        expr: max by (job) (up{job=~"pgsqueal.*"}) == 0 or absent(up{job=~"pgsqueal.*"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No pgsqueal instance answers. Caches go stale and the slot holds WAL.

      - alert: PgsquealNotStreaming
        expr: max by (job) (pgsqueal_active) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No pgsqueal instance is streaming from PostgreSQL.

      - alert: PgsquealInstanceDown
        expr: (up{job=~"pgsqueal.*"} == 0 or pgsqueal_active + pgsqueal_standby == 0) and on (job) pgsqueal_active == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not take over from the active pgsqueal instance."

      - alert: PgsquealRegionLagging
        expr: pgsqueal_region_lag_seconds > 10 and on (job, instance) pgsqueal_active == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Region {{ $labels.region }} is {{ $value | humanizeDuration }} behind the primary."

      - alert: PgsquealRegionFailing
        expr: rate(pgsqueal_region_errors_total[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Region {{ $labels.region }} keeps failing on its {{ $labels.source }}."

      - alert: PgsquealTableUncovered
        expr: pgsqueal_table_covered == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "PostgreSQL does not send what the rules of {{ $labels.table }} need."

      - alert: PgsquealPurgeStuck
        expr: pgsqueal_region_purge_owed == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Region {{ $labels.region }} has been owed a purge for 15 minutes."

      - alert: PgsquealGap
        # A gap is often found at the start, before the first scrape has seen a zero.
        expr: >
          increase(pgsqueal_gaps_total[15m]) > 0
          or (pgsqueal_gaps_total > 0 and time() - pgsqueal_start_time_seconds < 900)
        labels: { severity: warning }
        annotations:
          summary: Some changes could not be known, so keys are purged instead.

      - alert: PgsquealRedisRolledBack
        expr: increase(pgsqueal_region_rollbacks_total[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "Redis in region {{ $labels.region }} went back in time, so its keys are deleted again."

      - alert: PgsquealWalRetained
        expr: pgsqueal_retained_wal_bytes > 4 * pgsqueal_max_held_wal_bytes
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The slot keeps {{ $value | humanize1024 }}B of WAL on the primary."

      - alert: PgsquealJournalFailing
        expr: pgsqueal_journal_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The journal on {{ $labels.instance }} cannot be written."

      - alert: PgsquealCountedAsSynchronous
        expr: pgsqueal_counted_as_synchronous == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: synchronous_standby_names matches pgsqueal.

      - alert: PgsquealNothingRemoved
        expr: >
          sum by (job, region) (increase(pgsqueal_region_keys_sent_total{pass="first"}[6h])) > 10000
          and sum by (job, region) (increase(pgsqueal_region_keys_removed_total[6h])) == 0
        labels: { severity: warning }
        annotations:
          summary: "None of the keys sent to region {{ $labels.region }} was there. The rules may not match the application."
