import type { XdsErrorCode } from '../../util/errors';
import { NAME_FORM } from '../destination/feed';

const VARIABLES = "Check this container's LINKERD2_PROXY_* variables";
const LOG = "Check that controller's log";

/** What to check, where Linkerd differs from xDS. */
export const ADVICE: Readonly<Partial<Record<XdsErrorCode, string>>> = {
  BOOTSTRAP_MISSING: VARIABLES,
  BOOTSTRAP_INVALID: VARIABLES,
  NO_SOURCE: VARIABLES,
  TARGET_INVALID: `Write the target as linkerd:///${NAME_FORM}`,
  SERVER_UNREACHABLE: 'Run `linkerd check`, and check that this pod can reach that controller',
  STREAM_FAILED: LOG,
  CLIENT_CLOSED: 'Keep the LinkerdClient open for as long as it is in use',
  RESOURCE_INVALID: 'Correct the ServiceProfile, HTTPRoute or GRPCRoute that the field comes from',
  RESOURCE_NOT_FOUND: "Check the Service's name, namespace and port with `kubectl get service`",
  RESOURCE_UNAVAILABLE: LOG,
  WAIT_ABORTED: `${LOG}, or wait longer`,
  NO_ROUTE: "Compare the request with the Service's HTTPRoutes or GRPCRoutes, or add a route",
  NO_ENDPOINTS:
    'Check that the Service has ready pods. The controller leaves out a pod that is labelled ' +
    'as meshed and has no container named linkerd-proxy',
  CERTIFICATE_UNAVAILABLE:
    "Check the LINKERD2_PROXY_IDENTITY_* variables, the token, and the identity controller's log",
  HANDSHAKE_FAILED:
    "Check LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS, and that the server's certificate is for the name that is expected",
};
