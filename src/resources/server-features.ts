/** How far a management server is believed, from its `server_features` in the bootstrap. */
export interface ServerFeatures {
  /** `ignore_resource_deletion`: a deleted resource keeps serving (gRFC A53). */
  readonly ignoreResourceDeletion: boolean;
  /** `fail_on_data_errors`: an invalid or refused resource stops serving (gRFC A88). */
  readonly failOnDataErrors: boolean;
  /** `resource_timer_is_transient_error`: silence means slow, not missing (gRFC A88). */
  readonly resourceTimerIsTransient: boolean;
  /** `trusted_xds_server` (gRFC A81). */
  readonly trusted: boolean;
}
