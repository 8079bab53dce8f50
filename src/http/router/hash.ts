export { hashRequest } from '../../lb/request-hash';
