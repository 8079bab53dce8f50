export { certificateOf, type Ends, endsOf, identityOf, peerOf } from '../routing/peer';
