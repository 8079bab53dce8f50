// Moved.
export * from '../../bootstrap/management-servers';
