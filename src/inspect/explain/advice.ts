import type { XdsErrorCode } from '../../util/errors';
import type { LinkName } from './types';

const TARGET = 'Write the target as xds:///name. Any authority must be in the bootstrap';
const BACKEND = "Check the backends' logs";

/** The link that each error breaks, and what to check. */
export const ADVICE: Readonly<Record<XdsErrorCode, readonly [LinkName, string]>> = {
  BOOTSTRAP_MISSING: [
    'bootstrap',
    'Check that GRPC_XDS_BOOTSTRAP is set for this process, and that its file is mounted',
  ],
  BOOTSTRAP_INVALID: ['bootstrap', 'Correct it; `xds-mesh validate FILE` checks one offline'],
  TARGET_INVALID: ['bootstrap', TARGET],
  AUTHORITY_UNKNOWN: ['bootstrap', "Add the authority to the bootstrap's `authorities`"],
  NO_SOURCE: ['bootstrap', 'Give the bootstrap a source for it, or list it as a static resource'],
  SERVER_UNREACHABLE: [
    'connection',
    'Check that the control plane is running, and that this host can reach its address',
  ],
  STREAM_FAILED: [
    'connection',
    "Check the bootstrap's `api_type` and credentials, and the control plane's log for this node id",
  ],
  FILE_UNUSABLE: ['connection', 'Check that the file exists, and run `xds-mesh validate` on it'],
  POLL_FAILED: ['connection', "Check the REST server's address, and its log for this node id"],
  CLIENT_CLOSED: ['connection', 'Keep the XdsClient open for as long as it is in use'],
  UNSUPPORTED_VERSION: ['version', 'Have the control plane serve the v3 API'],
  RESOURCE_EXPIRED: ['version', 'Check that the control plane sends heartbeats within the TTL'],
  RESOURCE_INVALID: ['ack', 'Correct that field on the control plane'],
  LISTENER_MISMATCH: ['ack', "Check the Listener's address against the one that is bound"],
  RESOURCE_NOT_FOUND: [
    'references',
    'Check the spelling of the name, and that the control plane serves it to this node id',
  ],
  RESOURCE_REMOVED: ['references', 'Restore it on the control plane, or stop referring to it'],
  RESOURCE_TIMEOUT: [
    'references',
    'Check that the control plane serves it to this node id, and is not overloaded',
  ],
  RESOURCE_UNAVAILABLE: ['references', "Check the control plane's log for the error that it gave"],
  WAIT_ABORTED: [
    'references',
    'Check its name and the node id, or wait longer: a missing resource is known only after 15 s',
  ],
  NO_SCOPE: ['route', "Send the headers that make up a scope's key, or add a scope for them"],
  NO_VIRTUAL_HOST: ['route', "Add the host to a virtual host's `domains`, with any port it has"],
  NO_ROUTE: ['route', "Compare the request's path and headers with the routes, or add a route"],
  UNSUPPORTED_ACTION: ['route', 'Give the route an action that this kind of request can follow'],
  REQUEST_INVALID: ['route', 'Correct the request'],
  DNS_FAILED: ['endpoints', "Check that the cluster's host name resolves from this host"],
  NO_ENDPOINTS: [
    'endpoints',
    'Check that the service has running instances, and that the control plane has found them',
  ],
  NO_HEALTHY_ENDPOINTS: ['endpoints', "Check the backends' readiness and health checks"],
  ENDPOINTS_UNREACHABLE: [
    'endpoints',
    'Check that the backends listen on those addresses, and that no firewall is in the way',
  ],
  UPSTREAM_FAILED: ['endpoints', BACKEND],
  UPSTREAM_TIMEOUT: ['endpoints', BACKEND],
  CERTIFICATE_UNAVAILABLE: [
    'identity',
    "Check the bootstrap's `certificate_providers`, or the SDS secrets, and that none has expired",
  ],
  HANDSHAKE_FAILED: [
    'identity',
    "Check that each side trusts the other's CA, and the cluster's subject alternative names",
  ],
  DROPPED: ['policy', "Lower `policy.drop_overloads` in the cluster's endpoints"],
  CIRCUIT_OPEN: ['policy', 'Raise `circuit_breakers.thresholds`, or find why calls are piling up'],
  POLICY_FAILED: ['policy', "Check the cluster's load-balancing policy"],
  FILTER_FAILED: ['policy', "Check that filter in the Listener, and the route's override of it"],
};
