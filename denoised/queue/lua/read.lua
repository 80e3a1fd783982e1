local job = load_owned()
return job and view(job)
