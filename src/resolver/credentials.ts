export { ownTlsOf, XdsChannelCredentials } from '../rpc/grpc-internals'; // RENAME
